"""Where frames come from: folders, video files, network streams and cameras."""
