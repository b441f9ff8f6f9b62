"""The parts of scikit-learn on the default allowlist: estimators, and what they are configured with or hold."""

from __future__ import annotations

from recordable.trust.allowlist import allow

_ESTIMATOR_MODULES = (
    "calibration|cluster|compose|covariance|cross_decomposition|decomposition|discriminant_analysis|dummy|"
    "ensemble|feature_extraction|feature_selection|frozen|gaussian_process|impute|isotonic|"
    "kernel_approximation|kernel_ridge|linear_model|manifold|mixture|model_selection|multiclass|multioutput|"
    "naive_bayes|neighbors|neural_network|pipeline|preprocessing|random_projection|semi_supervised|svm|tree"
)
_CLASS = r"_?[A-Z]\w*"

# `sklearn.datasets` and `sklearn.utils` stay out: they download, read files and unpickle their caches.
allow(
    "sklearn",
    rf"({_ESTIMATOR_MODULES})(\.(_\w+|text|image|kernels|binning|predictor|gradient_boosting))*\.{_CLASS}",
    rf"_loss\.(_loss|loss|link)\.{_CLASS}",
    rf"metrics\.(_dist_metrics|_scorer)\.{_CLASS}",
    r"metrics\.(_classification|_ranking|_regression|cluster\._\w+)\.\w+_(score|error|loss|deviance|corrcoef)",
    r"metrics\.pairwise\.\w+_(kernel|distances|similarity)",
    r"feature_selection\._(univariate_selection|mutual_info)\.(chi2|(f|r|mutual_info)_(classif|regression))",
    r"feature_extraction\.text\.strip_accents_(ascii|unicode)",
    r"compose\._column_transformer\.make_column_selector",
    r"cluster\._kmeans\._kmeans_single_(lloyd|elkan)",
    r"utils\.validation\.check_array",
    r"utils\._bunch\.Bunch",
    rf"utils\._metadata_requests\.{_CLASS}",
)
