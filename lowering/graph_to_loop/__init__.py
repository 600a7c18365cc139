"""From whole tensors to loop nests in a host program."""
