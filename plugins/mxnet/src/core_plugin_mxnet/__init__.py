"""A front end for MXNet's checkpoints, and the worked example of the `frontends` hook."""
