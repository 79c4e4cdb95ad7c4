"""The Kronecker-factored Fisher (Martens and Grosse, 2015; Ritter et al., 2018).

Every weight with two or more axes is a matrix W, outputs by inputs, whose first column
is its bias. Q is the gradient at W of a random probe of the outputs (``probes``). As in
Shampoo (Gupta et al., 2018), the factors are the partial traces of W's Fisher::

    G = Σ Q·Qᵀ / predictions              A = Σ Qᵀ·Q, scaled to a trace of 1
    penalty = tr(G·ΔW·A·ΔWᵀ)              gradient = 2·G·ΔW·A,  with ΔW = W − W*
"""
