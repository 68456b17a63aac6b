"""The {{ cookiecutter.name }} back end of core-compiler."""
