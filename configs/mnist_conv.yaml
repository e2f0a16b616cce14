# 30 features of MNIST from a convolutional network: fx train --config mnist_conv
data: mnist
model: conv
n_components: 30
channels: [32, 64, 128]
max_epochs: 26
optimizer: muon
weight_decay: 0.1
augment: 0.4
validation_fraction: 0.05
