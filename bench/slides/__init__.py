"""From whole-slide images to tiles. Only the modules that read slides need OpenSlide and shapely."""
