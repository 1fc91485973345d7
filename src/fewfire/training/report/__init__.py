"""The figures of a finished run, and the page that shows them."""
