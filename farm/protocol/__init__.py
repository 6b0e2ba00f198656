"""What a client and a farm say to each other, and its versions."""
