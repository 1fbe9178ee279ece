"""The actor as an ONNX file, for any runtime, for Unity and for Godot. `runtime` and its imports need no torch."""
