"""Exported models: the `.stepwell` file, and running one. Nothing here imports Dynamo."""
