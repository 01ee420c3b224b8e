"""Export the network as a graph for each target and precision, and check each graph against torch."""
