"""A conversation and its reply, whatever the protocol, and how each family of models writes them."""
