"""A fresh authority, and one certificate that it has signed."""

from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

SERVER, CLIENT = ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH


def write_tls(folder, *, name="baton", uses=(SERVER, CLIENT), days=1):
    """Writes tls.crt, tls.key and ca.crt, and returns the folder."""
    signer, key = ec.generate_private_key(ec.SECP256R1()), ec.generate_private_key(ec.SECP256R1())
    now, pem = datetime.now(UTC), serialization.Encoding.PEM

    def named(text):
        return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])

    def sign(subject, owner, until, *extensions):
        builder = x509.CertificateBuilder(
            named("authority"),
            named(subject),
            owner.public_key(),
            x509.random_serial_number(),
            now - timedelta(days=9),
            now + timedelta(days=until),
        )
        for extension in extensions:
            builder = builder.add_extension(extension, critical=False)
        return builder.sign(signer, hashes.SHA256()).public_bytes(pem)

    folder.mkdir(exist_ok=True)
    (folder / "ca.crt").write_bytes(sign("authority", signer, 1, x509.BasicConstraints(True, None)))
    names = x509.SubjectAlternativeName([x509.DNSName(name)])
    (folder / "tls.crt").write_bytes(sign("member", key, days, names, x509.ExtendedKeyUsage(uses)))
    plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    (folder / "tls.key").write_bytes(key.private_bytes(pem, *plain))
    return str(folder)
