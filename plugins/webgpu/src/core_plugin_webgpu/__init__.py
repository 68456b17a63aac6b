"""The WebGPU back end."""
