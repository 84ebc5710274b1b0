"""The passes, and the pipelines that name them."""
