"""From a graph of Dynamo's to a function: its ops are cut into pieces, and each distinct piece is traced once."""
