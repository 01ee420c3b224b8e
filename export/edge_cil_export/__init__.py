"""From the network to an ONNX graph at each target's precision, checked against torch."""
