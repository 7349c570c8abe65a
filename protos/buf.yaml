version: v2
lint:
  use: [STANDARD]
  ignore_only:
    # These enums keep TensorFlow's value names, so that JSON and text forms match too.
    ENUM_VALUE_PREFIX: [snapreg/v1/tensorflow.proto]
    ENUM_ZERO_VALUE_SUFFIX: [snapreg/v1/tensorflow.proto]
breaking:
  use: [FILE]
