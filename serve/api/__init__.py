"""The HTTP server. Each API is a codec: a package that turns bodies into jobs and replies."""
