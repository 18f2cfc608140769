#!/usr/bin/env bash
# Make a stack's secrets in FOLDER, by default deploy/.secrets: S3 keys, Jupyter's token and Dask's certificate.
# Those that exist are kept, so delete one to renew it.
set -euo pipefail
folder=${1:-$(dirname "$0")/.secrets}
umask 077
mkdir -p "$folder/tls"
chmod 700 "$folder"
cd "$folder"

if [[ ! -s s3.env ]]; then
    key=$(openssl rand -hex 10)
    secret=$(openssl rand -hex 24)
    printf 'AWS_ACCESS_KEY_ID=%s\nAWS_SECRET_ACCESS_KEY=%s\n' "$key" "$secret" >s3.env
fi
if [[ ! -s jupyter.env ]]; then
    token=$(openssl rand -hex 24)
    echo "JUPYTER_TOKEN=$token" >jupyter.env
fi
if [[ ! -s tls/tls.key || ! -s tls/tls.crt ]]; then
    openssl ecparam -name prime256v1 -genkey -noout -out tls/tls.key
    openssl req -x509 -key tls/tls.key -days 730 -subj /CN=cubesep -out tls/tls.crt
fi
# A container's user must read what is mounted from here. The folder above keeps this machine's other users out.
chmod -R a+rX tls
