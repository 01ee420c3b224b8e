"""Sources of frames, the frame loop and its sinks."""
