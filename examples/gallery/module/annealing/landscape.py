import math


def height(x):
    return x * x / 10 + math.sin(3 * x)
