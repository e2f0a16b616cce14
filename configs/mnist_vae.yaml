# A variational autoencoder of MNIST, to draw new digits from: fx train --config mnist_vae
data: mnist
model: dense
n_components: 20
hidden: [256, 128]
variational: true
max_epochs: 6
learning_rate: 0.012
weight_decay: 0.05
validation_fraction: 0.05
