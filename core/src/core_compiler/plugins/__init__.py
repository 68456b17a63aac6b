"""What a plugin implements, how it is found, and the targets that it defines."""
