# 30 features of MNIST from a dense network: fx train --config mnist_dense
data: mnist
model: dense
n_components: 30
hidden: [768, 384]
max_epochs: 50
learning_rate: 0.004
weight_decay: 0.1
augment: 0.5
validation_fraction: 0.05
