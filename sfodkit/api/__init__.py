"""The verbs of sfodkit, one in each file: typed options go in, and a result comes out."""
