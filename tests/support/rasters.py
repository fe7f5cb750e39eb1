"""GeoTIFF's tags, as tifffile takes them."""


def geotiff_tags(left=500_000.0, top=4_100_000.0, size=10.0, epsg=32633, nodata=None, is_point=False):
    keys = (1, 1, 0, 3, 1024, 0, 1, 1, 1025, 0, 1, 1 + is_point, 3072, 0, 1, epsg)
    return [
        (33550, "d", 3, (size, size, 0.0)),
        (33922, "d", 6, (0.0, 0.0, 0.0, left, top, 0.0)),
        (34735, "H", len(keys), keys),
        *([] if nodata is None else [(42113, "s", 0, str(nodata))]),
    ]
