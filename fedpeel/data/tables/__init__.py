"""Tables of text, of numbers and categories, or of images, in any of the usual file formats."""
