"""Dense and convolutional autoencoders, their training and its monitoring."""
