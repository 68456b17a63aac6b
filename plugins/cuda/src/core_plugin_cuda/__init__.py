"""The NVIDIA back end of core-compiler."""
