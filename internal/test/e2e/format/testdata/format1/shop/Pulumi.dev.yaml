secretsprovider: hashivault://pillion
encryptedkey: cGlsbGlvbjp2MTpxZDZlZTZsaHY0M2hocXdvM3hwM256aGZibw==
config:
  shop:password:
    secure: v1:2QWLlVzM5waEmtTE:WhXDO63lYkZ8zrGagCqkbKa1ho3ZuahpIHy5tkok
