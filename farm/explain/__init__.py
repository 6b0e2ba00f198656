"""What `farm explain` says, worked out where the database and the fingerprints are. It only reads."""
