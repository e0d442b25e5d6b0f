"""Thought slots: an autoencoder from the token states of a text to a fixed matrix, as an encoder and a decoder."""
