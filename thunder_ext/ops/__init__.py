"""A torch op as thunder_ext sees it: its schema, what one call of it returns, and how tensors lie in memory."""
