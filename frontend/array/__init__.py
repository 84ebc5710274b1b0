"""The array functions, named as in the array API standard. Each traces to `ten` ops."""
