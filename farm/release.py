"""The version of both packages, `farm` and `farm_runtime`."""

VERSION = "0.2.0"
