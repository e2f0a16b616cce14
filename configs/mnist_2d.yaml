# MNIST in two features, to plot: fx train --config mnist_2d
data: mnist
model: dense
n_components: 2
hidden: [256, 256, 256, 256]
max_epochs: 80
batch_size: 1024
optimizer: muon
learning_rate: 0.004
weight_decay: 0.1
augment: 0.5
validation_fraction: 0.05
