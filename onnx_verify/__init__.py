"""Prove that an ONNX classifier keeps its answer on a whole region of inputs."""
