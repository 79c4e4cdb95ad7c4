"""The Kronecker-factored Fisher (Martens and Grosse, 2015; Ritter et al., 2018).

For a layer whose bias and weights are the matrix W, with ΔW = W − W*::

    A = mean of a·aᵀ     a: the layer's input at one position, after a 1 for the bias
    G = mean of Σ δ·δᵀ   δ: a random vector on the logits, taken back to the layer's
                            output; the sum is over positions and calls
    penalty = tr(G·ΔW·A·ΔWᵀ)              gradient = 2·G·ΔW·A
"""
