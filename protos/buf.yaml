version: v2
lint:
  use: [STANDARD]
  ignore_only:
    # These enums keep TensorFlow's value names, so that JSON and text forms match too.
    ENUM_VALUE_PREFIX: [snapreg/v1/tensorflow.proto]
    ENUM_ZERO_VALUE_SUFFIX: [snapreg/v1/tensorflow.proto]
  # tensorflow.proto has a Java package of its own, and says why.
  except: [PACKAGE_SAME_JAVA_PACKAGE]
breaking:
  use: [FILE]
  # The contracts of 0.1 and 0.2 have none of these options, and buf counts setting one as a change.
  # They do not reach the wire. The Java example fails to compile if its names move.
  except:
    - FILE_SAME_GO_PACKAGE
    - FILE_SAME_JAVA_MULTIPLE_FILES
    - FILE_SAME_JAVA_OUTER_CLASSNAME
    - FILE_SAME_JAVA_PACKAGE
