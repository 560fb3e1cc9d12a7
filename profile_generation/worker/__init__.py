"""The child process. Apart from the HTTP client it needs only the standard library of Python 3.8."""
