"""The commands, the HTML report and the `torch.compile` back end."""
