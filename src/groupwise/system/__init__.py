"""What any program needs of its host: signals, files, threads, HTTP and text."""
