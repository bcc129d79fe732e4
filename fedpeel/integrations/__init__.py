"""Other projects' strategies, data sets and services. Catalogues import them only when named."""
