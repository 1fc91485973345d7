"""Convolutional spiking networks beside their peers."""
