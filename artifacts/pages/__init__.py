"""A run as a page: HTML, Markdown for Prefect, and JUnit XML."""
