load("@rules_python//python:defs.bzl", "py_library", "py_test")

# Bazel builds no C++, so this is the XLA back end. JAX and the other
# dependencies come from the interpreter: see docs/install.md.
py_library(
    name = "sparse_optax",
    srcs = glob(["sparse_optax/**/*.py"]),
    data = ["sparse_optax/py.typed"],
    imports = ["."],
    visibility = ["//visibility:public"],
)

TEST_PATTERNS = [
    "tests/**/test_*.py",
    "tests/**/*_test.py",
]

py_library(
    name = "test_support",
    testonly = True,
    srcs = ["conftest.py"] + glob(
        ["tests/**/*.py"],
        exclude = TEST_PATTERNS,
    ),
    data = ["pyproject.toml"] + glob(
        [
            "README.md",
            "docs/**",
            "notebooks/*.ipynb",
            "tests/**",
        ],
        exclude = [
            "**/__pycache__/**",
            "tests/**/*.py",
        ],
    ),
    deps = [":sparse_optax"],
)

# One target per file: tests/grad/test_grad.py is //:grad_test_grad.
[
    py_test(
        name = path[len("tests/"):-len(".py")].replace("/", "_"),
        size = "large",
        srcs = [
            path,
            "tests/bazel_main.py",
        ],
        args = [path],
        legacy_create_init = False,
        main = "tests/bazel_main.py",
        deps = [":test_support"],
    )
    for path in glob(
        TEST_PATTERNS,
        allow_empty = True,
        # These need the installed package, or a checkout.
        exclude = [
            "tests/rows/test_backend.py",
            "tests/sharding/test_exchange.py",
            "tests/sharding/test_shared_collectives.py",
            "tests/test_benchmark.py",
            "tests/test_examples.py",
        ],
    )
]

py_test(
    name = "doctests",
    size = "medium",
    srcs = ["tests/bazel_main.py"],
    args = ["sparse_optax"],
    legacy_create_init = False,
    main = "tests/bazel_main.py",
    deps = [":test_support"],
)
