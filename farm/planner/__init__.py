"""From a graph to a plan: rewrites, hoisting, splitting into scopes, and buffers. It does no I/O."""
