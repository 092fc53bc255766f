"""Claude on Amazon Bedrock: AWS's paths, formats and signatures, adapted to the one engine."""
