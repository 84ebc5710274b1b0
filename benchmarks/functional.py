"""A workload as a pure function with donated arguments: the form that JAX and backlit share."""

from workloads import Lamb, Matmul


class Step:
    """Calling it runs `function(*arguments)` once, and feeds the donated arguments back."""

    def __init__(self, function, arguments, donated):
        self.function, self.arguments, self.donated = function, list(arguments), donated

    def __call__(self):
        results = self.function(*self.arguments)
        self.arguments[: self.donated] = results[: self.donated]
        return results[-1]


def build(library, nn, make_optimizer, workload, jit, put):
    """`library` has `value_and_grad` and `tree`. The step returns what the libraries compare."""

    def narrow(tree):
        cast = lambda x: x.astype("bfloat16") if x.dtype == "float32" else x
        return library.tree.map(cast, tree) if workload.half else tree

    params, inputs = workload.data()
    params, inputs = put(params), put(narrow(put(inputs)))
    loss = lambda params, *inputs: workload.loss(nn, narrow(params), *inputs)
    if isinstance(workload, Matmul):
        return Step(jit(lambda a, b: (workload.product(a, b),), ()), inputs, 0)
    if not (workload.trains or isinstance(workload, Lamb)):
        gradient = lambda *arguments: (library.value_and_grad(loss)(*arguments),)
        return Step(jit(gradient, ()), (params, *inputs), 0)
    optimizer = make_optimizer(trust=isinstance(workload, Lamb))

    def train(params, state, *inputs):
        value, grads = library.value_and_grad(loss)(params, *inputs)
        return *optimizer.update(params, grads, state), value

    def update(params, state, grads):
        params, state = optimizer.update(params, grads, state)
        return params, state, params[0][0]

    function = jit(train if workload.trains else update, (0, 1))
    return Step(function, (params, put(optimizer.init(params)), *inputs), 2)
