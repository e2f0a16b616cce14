# 30 features of MNIST that classify well, learned without labels: fx train --config mnist_features
data: mnist
model: conv
n_components: 30
channels: [32, 64, 64]
contrastive: 0.3
temperature: 0.5
augment: 1.0
max_epochs: 12
batch_size: 512
optimizer: muon
learning_rate: 0.004
weight_decay: 0.1
validation_fraction: 0.02
