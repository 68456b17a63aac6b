"""Offloads convolution, fully connected and pooling layers to Arm Compute Library."""
