from onnx_verify.cli import main

main()
