"""From a model, through `torch.export`, to a `.stepwell` file."""
