"""The back end for Apache's Versatile Tensor Accelerator, in its default configuration."""
